# The module is built for the kernel in KDIR; by default, the running one.
export KDIR
export PREFIX DESTDIR SIGN_KEY SIGN_CERT

SHELL_SCRIPTS = $(shell grep -rlE '^\#(!.*(ba| |/)sh$$| shellcheck shell)' scripts packaging .ci)
KMOD_SOURCES = kmod/src/sysprof_main.rs

.PHONY: install install-reader install-module uninstall deb test-kernels test-old-kernels test-arm64 test-stock test-in-tree test-packages test-pythons test-servers test-systemd soak
.PHONY: all reader module insert-module demo setup test lint test-host test-guest test-more test-faults test-reader-faults test-stress stress fuzz bench guide clean
.NOTPARALLEL:

# "reader" is the sysprof-rs command, which reads samples from the kernel module.
all: reader

reader:
	cargo build --release --locked

module:
	@scripts/build-module

insert-module:
	@scripts/insert-module $(PARAMS)

install: install-reader
	@scripts/install module || echo "Installed without the module; 'sysprof-rs record' will use perf." >&2

install-reader:
	@scripts/install reader

install-module:
	@scripts/install module

uninstall:
	@scripts/install remove

deb:
	@scripts/build-deb

demo:
	@scripts/setup demo
	@scripts/demo

setup:
	@scripts/setup test

test: setup lint test-host test-guest

# CI runs this after `test`.
test-more: setup test-reader-faults test-faults test-stress

lint:
	cargo fmt --all --check
	rustfmt --edition 2021 --check $(KMOD_SOURCES)
	rustfmt --edition 2024 --check fuzz/parser.rs
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo clippy --locked --workspace --test guest -- -D warnings
	KDIR=$$(scripts/lab/kernel) scripts/build-module CLIPPY=1 KRUSTFLAGS=-Dwarnings KCFLAGS=-Werror
	KDIR=$$(scripts/lab/kernel) scripts/lab/build-test-module
	scripts/check-arm64
	shellcheck $(SHELL_SCRIPTS)
	scripts/lint-python
	scripts/lint-page

# The #[ignore] tests need root, or a server that `test-servers` builds.
test-host:
	cargo test --locked --workspace -- $(if $(filter 0,$(shell id -u)),--include-ignored --skip a_collector_)

test-guest:
	scripts/test-guest

# Tests the interpreters listed in SYSPROF_PYTHONS, in addition to the system's.
test-pythons:
	cargo test --locked --workspace --lib --test host -- $(if $(filter 0,$(shell id -u)),--include-ignored) python
	scripts/test-guest -- python::

test-stress:
	scripts/stress --short

test-faults:
	scripts/test-faults

test-reader-faults:
	scripts/test-reader-faults

# The targets from here to `soak` are too slow for CI.
test-kernels: setup
	scripts/test-kernels

test-old-kernels: setup
	scripts/test-old-kernels

test-arm64:
	@scripts/setup test-arm64
	scripts/test-arm64

test-stock:
	@scripts/setup stock
	scripts/test-stock

test-in-tree: setup
	scripts/test-in-tree

test-packages:
	@scripts/setup stock
	scripts/test-packages

test-systemd:
	@scripts/setup stock
	scripts/test-systemd

test-servers: setup
	scripts/test-servers

soak: setup
	scripts/soak

stress: setup
	scripts/stress $(if $(SEED),--seed $(SEED))

bench: setup
	scripts/bench $(PARTS)

# Regenerates the output that docs/guide.md and README.md show.
guide: setup
	scripts/guide

fuzz:
	scripts/fuzz

clean:
	cargo clean
	rm -rf build
