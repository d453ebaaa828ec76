"""The catalogue: what is known of each image on each GPU, as a page and as Markdown."""
