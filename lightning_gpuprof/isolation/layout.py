"""The names by which the launcher and an isolated program find each other's variables and files."""

VARIABLE = "LIGHTNING_GPUPROF_ISOLATED"  # the program's private folder; sitecustomize repeats this name
UNGUARDED = "LIGHTNING_GPUPROF_ISOLATED_UNGUARDED"  # is set where Landlock does not protect the files
KEEPER = "LIGHTNING_GPUPROF_ISOLATED_KEEPER"  # the keeper's process id; keeper.py repeats this name

# Inside the private folder:
SHADOW = "files"  # what the program has changed, under each file's absolute path
TEMPORARY = "tmp"  # the program's TMPDIR, or a link to it
USERS_TEMPORARY = "tmp-of-user"  # a link to the TMPDIR that it would have had
CHANGES = "files-changed"  # one byte that says whether there is a shadow, then random ones that each change renews
WRITABLE = "files-writable"  # lists the places where writes are real
SHARED_MEMORY = "shared-memory"  # lists the segments and semaphores that the program's Pythons have made
CHANGES_BYTES = 9
