"""Having the target write the responses that a drafter trains on."""
