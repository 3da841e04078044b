"""`install` puts this folder on `sys.path`. Each module here replaces itself when it is imported."""
