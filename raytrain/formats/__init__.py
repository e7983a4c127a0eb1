"""One file per dataset layout: files on disk become tables of samples."""
