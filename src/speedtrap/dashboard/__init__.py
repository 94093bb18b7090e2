"""The web page: one front end in `site/`, and the data files that it reads, served or exported."""
