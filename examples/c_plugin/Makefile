# `make` builds libdisk.so; `make check` runs the conformance suite on it.

PYTHON ?= python3
CFLAGS ?= -O2 -Wall -Wextra -Wno-unused-parameter
INCLUDE = $(shell $(PYTHON) -c "from tensorquay.plugins import native; print(native.include_dir())")

libdisk.so: disk.c
	$(CC) -std=c11 -shared -fPIC $(CFLAGS) -I"$(INCLUDE)" $< -o $@

.PHONY: check
check: libdisk.so
	$(PYTHON) -m tensorquay plugins check ./libdisk.so "disk://$${TMPDIR:-/tmp}"
