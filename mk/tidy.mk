# `make tidy` runs clang-tidy on every C file, or on TIDY_FILES; with -j, on several at once.
TIDY_FILES ?= $(shell find lib src test -name '*.c')
TIDY_TARGETS := $(addprefix tidy/,$(TIDY_FILES))

.PHONY: tidy $(TIDY_TARGETS)

tidy: $(TIDY_TARGETS)

$(TIDY_TARGETS): tidy/%:
	@clang-tidy --quiet $* -- $(SOURCE_FLAGS) -Itest/unit -fno-caret-diagnostics
