"""What users do with data and trained runs. The command line has a command for each."""
