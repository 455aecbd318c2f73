"""Sizes that suit the hardware. Changing one may change the speed and the rounding, but never a draw."""

# For calls from outside `jit`
OWN_SMALL_SHAPES, OWN_LARGE_SHAPES = 1, 6  # how many of a function's shapes are compiled as they come
STEPS_TO_SPARE = 500_000  # a small call, and about what rounding one up may waste
MOST_MEMORY_MAPS = 40_000  # of the 65,530 that Linux allows; beyond it, compiled programs are dropped

# On a CPU
LANES = 64  # series side by side in a loop over time
FEWEST_LANES = 32  # LLVM does not vectorise shorter loops
FEWEST_SERIES_TO_PAD = 4  # up to FEWEST_LANES; fewer run as scalars
NARROWEST_VECTOR = 8  # floats
UNROLL = 4
VECTOR = 32  # XLA reduces this many values directly
CLASHING_STRIDE = 512
LONGEST_ALONE = 1024  # with so few series, only short ones are worth a scalar loop
LONGEST_SEQUENTIAL = 16_384  # beyond it, running float32 sums drift and the lanes outgrow the cache
LONGEST_UNBLOCKED = 8192  # steps of a scan
STEPS_A_BLOCK = 512
MOST_CHANNELS_SPELLED_OUT = 16
SEARCH_BLOCK = 32  # points that a segmentation takes at once
TILES_A_GROUP = 128  # blocks of starts whose bounds are updated together
LONGEST_BY_PREFIX_SUMS = 2400
PREFIX_SUMS_BLOCK = 128  # the most stops that such a search takes at once
CPU_TABLE_POINTS = 2**15  # a table that many permutations pass over stays in the nearest cache
CPU_SEARCH_POINTS = 2**14  # a search keeps several arrays for each point
CPU_CHUNK_POINTS = 2**16
CPU_STATISTIC_POINTS = 2**17  # for a user's statistic
SWEEP_BLOCK_ELEMENTS = 2**19  # of a trial's largest array, over the replications that run side by side
WIDEST_SWEEP_BLOCK = 4096
MOST_POINTS_UNOPTIMISED = 5000  # optimising would take seconds, and save milliseconds
LONGEST_PLAIN_SUM = 2048  # a longer float32 sum needs a tree
BLOCKS_PER_CPU = 16  # enough to hide the exchange between devices

# On a GPU
GPU_UNROLL, GPU_UNROLL_OF_LONG_STEPS = 32, 8  # steps of time in one kernel
GPU_FEW_CELLS = 2**26  # up to here a recursion waits for its launches, and beyond for memory
GPU_WIDE_BLOCK, GPU_NARROW_BLOCK = 64, 16  # for each; XLA makes one kernel of a narrow block's walk
GPU_LONGEST_WALKED = 256  # beyond it, running costs come from an associative scan
GPU_SEARCH_POINTS = 2**24  # with its arrays for each point, about a gigabyte
GPU_POINTS_WORTH_A_TURN = 4096  # for each series of a batch; longer ones are segmented one at a time
GPU_LONGEST_EXHAUSTIVE = 2**18  # and so are all beyond this
GPU_LONG_SEARCH_BLOCK = 2048  # the points that those take at once
GPU_TABLE_POINTS = 2**25
GPU_CHUNK_POINTS = 2**28  # values in memory at once, which is a gigabyte
ARRAYS_ALIVE = 4  # about how many as large as its largest a program holds at once
BLOCKS_PER_GPU = 256  # a block is sized for a CPU's cache; a GPU needs many at once to be busy
GPU_MEMORY_SHARE = 1 / 4  # for a chunk of a sweep: two are in flight, and the user has arrays too
GPU_BRIEF_WORK = 2**39  # operations a chunk: from 20 ms on an H100 to about a second on a small card
GPU_MOST_REPS = 2**24  # a chunk; beyond it, the host's share is too small to matter
GPU_CELLS_WORTH_STAGING = 2**30  # with fewer, a recursion's time goes on launches, of which stages save none
GPU_STAGES = 4
SMALL_JOB = 2**20  # values, which a CPU finishes in less time than a GPU's program takes to compile
