"""Where a build keeps files: a disk, S3 or GCS. A *location* is an absolute path, or a URL of those."""
