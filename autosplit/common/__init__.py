"""Small helpers that every layer uses: errors, sizes, wording and files."""
