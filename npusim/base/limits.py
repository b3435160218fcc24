"""The stated limits. They lie above real use, and are checked before memory is spent."""

MIB = 2**20

RANK = 8
CORES = 1024
STRIDE = 4096
BUFFER_BYTES = 256 * MIB
CHIP_FILE_BYTES = 1 * MIB
TABLE_FILE_BYTES = 16 * MIB
PROFILE_FILE_BYTES = 16_384 * MIB  # read as a stream
PROGRAM_FILE_BYTES = 256 * MIB
NETWORK_FILE_BYTES = 256 * MIB
ONNX_FILE_BYTES = 2048 * MIB
LINE_CHARACTERS = 65_536
LAYERS = 100_000
NODES = 300_000
# In one lowered kernel. With its loads and flags, each is about 7 instructions.
MMADS_PER_CORE = 5_000_000
TILES_PER_CORE = 250_000
INSTRUCTIONS_IN_LOOPS = 5_000_000  # of a core whose loops read their counts from GM
LOOP_DEPTH = 8
SWEEP_POINTS = 100_000
SWEEP_WORKLOADS = 64
TILE_CALLS_PER_CORE = 200_000  # loads, stores and matmuls of a tile kernel
CHIPS = 2**20
CHIPS_WITH_NUMBERS = 256
MICRO_BATCHES = 16_384
PASSES = 2**20  # forward and backward, of every micro-batch through every chunk of a pipeline
BLOCKS = 1024  # of a language model
EXPERTS = 4096  # in a block
ROUTED_ROWS = 2**22  # of a micro-batch, whose numbers float32 must hold with a half
MODEL_WIDTH = 2**22  # its vocabulary, or a layer's width
TOKENS = 2**24  # in one micro-batch
