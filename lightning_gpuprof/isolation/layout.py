"""What the launcher keeps in an isolated program's private folder, and how the program finds it."""

VARIABLE = "LIGHTNING_GPUPROF_ISOLATED"  # holds the folder; the start-up file knows this name as well
UNGUARDED = "LIGHTNING_GPUPROF_ISOLATED_UNGUARDED"  # is set where the kernel does not protect the files
KEEPER = "LIGHTNING_GPUPROF_ISOLATED_KEEPER"  # holds its process id; it knows this name as well

SHADOW = "files"  # what the program has changed, under each file's absolute path
TEMPORARY = "tmp"  # the program's TMPDIR, or a link to it
USERS_TEMPORARY = "tmp-of-user"  # a link to the TMPDIR that it would have had
CHANGES = "files-changed"  # a byte that is set once there is a shadow, and random ones that follow each change
WRITABLE = "files-writable"  # lists the places where writes are real
SHARED_MEMORY = "shared-memory"  # lists the segments and semaphores that the program's Pythons have made
CHANGES_BYTES = 9
