"""Small samples made for this project, with what generates them."""
