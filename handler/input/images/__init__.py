"""A request's images, from the URLs in its body to upright RGB pixels. What a model makes of those is not here."""
