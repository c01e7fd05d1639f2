"""From tokenised requests to the packed rows that training reads."""
