"""What native workers do to a field while they write it into a batch. A file or folder for each."""
