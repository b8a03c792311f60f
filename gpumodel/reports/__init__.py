"""Every sentence, table and HTML template."""
