"""How many images a request may have, and how large. Those in `data:` URLs are also bounded by the body's limit."""

MAX_IMAGES = 100
MAX_IMAGE_PIXELS = 64_000_000  # the largest photos of phones have about 50 million
MAX_IMAGE_SIDE = 65_535
MAX_REQUEST_PIXELS = 128_000_000
# Each scan of a progressive JPEG is a pass over its pixels. Encoders write about ten. The count takes in any bytes that
# only look like the start of one, of which 20 MB of appended video have about 300.
MAX_JPEG_SCANS = 500
# Pillow copies all the EXIF so far for each further block of it. A photo has one, and one in each picture inside it.
MAX_JPEG_EXIF_BLOCKS = 100
MAX_PNG_METADATA_BYTES = 8_000_000  # of one compressed text or colour profile, unpacked

MAX_FETCHED_IMAGE_BYTES = 20_000_000
MAX_FETCHED_BYTES = 60_000_000  # for a request
MAX_FETCH_SECONDS = 10.0
MAX_REDIRECTS = 5
