"""Reading files: tables, folders, encodings, downloads and hashes of contents."""
