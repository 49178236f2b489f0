"""How many images a request may have, and how large. Those in `data:` URLs are also bounded by the body's limit."""

MAX_IMAGES = 100
MAX_IMAGE_PIXELS = 64_000_000  # the largest photos of phones have about 50 million
MAX_IMAGE_SIDE = 65_535
MAX_REQUEST_PIXELS = 128_000_000
# Each scan of a progressive JPEG is a pass over its pixels. Encoders write about ten. The count takes in any bytes that
# only look like the start of one, of which 20 MB of appended video have about 300.
MAX_JPEG_SCANS = 500

MAX_FETCHED_IMAGE_BYTES = 20_000_000
MAX_FETCHED_BYTES = 60_000_000  # for a request
MAX_FETCH_SECONDS = 10.0
MAX_REDIRECTS = 5
