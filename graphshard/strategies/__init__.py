"""What each mesh axis splits: a file for each, in one table."""
