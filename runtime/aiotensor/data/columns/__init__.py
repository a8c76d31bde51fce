"""The kinds of column, a file or folder for each."""
