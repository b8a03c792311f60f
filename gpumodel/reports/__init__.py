"""What all answers share: number formats, tables, colours and the template loader."""
