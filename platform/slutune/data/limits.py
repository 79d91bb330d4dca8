"""Input size limits. Real data sets are far smaller, so larger input is rejected early."""

MAX_UTTERANCE_CHARACTERS = 10_000
MAX_ANNOTATION_CHARACTERS = 100_000
MAX_LABEL_CHARACTERS = 1_000
MAX_CLASSES = 5_000
MAX_COLUMNS = 1_000
MAX_ROWS = 20_000_000
MAX_FILE_BYTES = 2_000_000_000  # an Arrow string column holds at most 2³¹ bytes
MAX_DIRECTORY_DEPTH = 6
MAX_YAML_DEPTH = 50
MAX_YAML_EXPANSION_RATIO = 10
MAX_TEMPLATE_CHARACTERS = 100_000_000
# Deflate compresses text by a factor of 3 to 30.
MAX_COMPRESSION_RATIO = 200
# MAX_COMPRESSION_RATIO applies only to archives whose uncompressed size exceeds this threshold.
COMPRESSION_RATIO_THRESHOLD_BYTES = 50_000_000
