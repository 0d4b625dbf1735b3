"""`ernie data prepare`: cleaning data, and tokenizing it to shards."""
