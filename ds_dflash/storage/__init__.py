"""Object stores: inputs are downloaded, and a run works on a local copy that is uploaded."""
