VENV := .venv
BIN := $(VENV)/bin
CASES ?= ../shared/cases
OWN_CASES := tests/cases
# The cases in CASES, without any copy of one of ours. If it has no folders, it is passed on as it is.
OTHER_CASES := $(or $(filter-out $(addprefix %/,$(subst $(OWN_CASES)/,,$(wildcard $(OWN_CASES)/*/))),$(wildcard $(CASES)/*/)),$(CASES))

CARGO := CARGO_TARGET_DIR=build/cargo PYO3_NO_PYTHON=1 PATH="$$PATH:$$HOME/.cargo/bin" cargo
PLUGIN := --manifest-path watchword/cni/plugin/Cargo.toml
# It is checked in the profile that `setup` has built, so that AWS-LC is compiled once.
RELAY := --manifest-path proxy/relay/crate/Cargo.toml
FUZZ := proxy/relay/crate/fuzz
FUZZ_SECONDS ?= 60

.PHONY: demo test platforms vm-test bench soak image release manifest lint cases fuzz lock setup test-setup

demo: setup  ## Start the example shop in a lab, and show what happens on real packets
	@$(BIN)/python examples/demo.py

# The lab's tests mostly wait, so they run side by side. So do two real clusters, but no more.
test: test-setup  ## The tests, with a sample of the cases on real packets and of the real clusters
	$(CARGO) test --quiet --locked $(PLUGIN)
	$(CARGO) test --quiet --locked --tests --release $(RELAY)
	$(BIN)/pytest --ignore tests/cluster --numprocesses 3 --dist worksteal
	$(BIN)/pytest tests/cluster --numprocesses 2 --dist loadgroup

platforms:  ## `test`, with the clusters, relays and installs that it has no time for
	WATCHWORD_PLATFORMS=all $(MAKE) test

vm-test:  ## The IPVS tests on Debian's kernel, under QEMU; ARGS gives pytest other arguments
	@scripts/setup $(VENV) qemu-system-x86_64:qemu-system-x86 ipvsadm:ipvsadm busybox:busybox-static depmod:kmod
	scripts/vm-test $(VENV) $(or $(ARGS),-v tests/lab/test_ipvs.py)

bench: setup  ## Watchword beside no mesh, an HAProxy pair and, given its binary, ztunnel, into build/bench.json; ARGS=--help lists the options
	@$(BIN)/python -m bench $(ARGS)

soak: setup  ## Twenty minutes of checked traffic under faults, in a lab; ARGS=--help lists the options
	@$(BIN)/python -m soak $(ARGS)

image: setup  ## dist/watchword-image.tar, tagged localhost/watchword:dev
	scripts/image

release: setup  ## The wheel, the image and the chart in dist/release, with a bill of materials and checksums; needs helm and syft
	scripts/release $(VENV)

manifest:  ## deploy/watchword.yaml, from the chart; needs helm
	scripts/manifest >deploy/watchword.yaml

lint: setup  ## Style, types, and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(CARGO) fmt --check $(PLUGIN)
	$(CARGO) clippy --quiet --locked --all-targets $(PLUGIN) -- -D warnings
	$(CARGO) fmt --check $(RELAY)
	$(CARGO) fmt --check --manifest-path $(FUZZ)/Cargo.toml
	$(CARGO) clippy --quiet --locked --release --all-targets --all-features $(RELAY) -- -D warnings

cases: setup  ## Our cases and those in CASES: offline, live, and those in CASES under mTLS; live again under redirection
	@$(BIN)/watchword verify $(OWN_CASES) $(OTHER_CASES)
	@$(BIN)/watchword verify --live $(OWN_CASES) $(OTHER_CASES)
	@$(BIN)/watchword verify --live --mesh audit $(OTHER_CASES)
	@$(BIN)/watchword verify --live --datapath redirect $(OWN_CASES) $(OTHER_CASES)
	@$(BIN)/watchword verify --live --datapath redirect --mesh audit $(OTHER_CASES)

# Safe Rust needs no sanitizer, and without one cargo-fuzz needs no nightly compiler.
fuzz: setup build/tools/bin/cargo-fuzz  ## Every fuzz target in turn, each for FUZZ_SECONDS
	for target in $(basename $(notdir $(wildcard $(FUZZ)/targets/*.rs))); do \
		mkdir -p build/fuzz/$$target && export PATH="$(CURDIR)/build/tools/bin:$$PATH" && \
		$(CARGO) fuzz run --sanitizer none --fuzz-dir $(FUZZ) --target-dir build/fuzz/cargo $$target build/fuzz/$$target \
			-- -max_total_time=$(FUZZ_SECONDS) -max_len=512 -len_control=0 -timeout=10 -verbosity=0 -print_final_stats=1 \
			|| exit; \
	done
	WATCHWORD_FUZZ_SECONDS=$(FUZZ_SECONDS) $(BIN)/pytest --quiet --capture=no tests/fuzz

build/tools/bin/cargo-fuzz:
	command -v c++ >/dev/null || $$([ "$$(id -u)" = 0 ] || echo sudo) apt-get install -qq -y g++
	$(CARGO) install --quiet --locked --debug --root build/tools cargo-fuzz

lock:  ## Pin the dependencies again; needs uv
	uv pip compile --quiet --no-header --no-annotate --generate-hashes --python-version 3.11 --python-platform linux \
		--extra dev pyproject.toml -o requirements.lock

setup:
	@scripts/setup $(VENV)

test-setup:
	@scripts/setup $(VENV) chromium:chromium chromedriver:chromium-driver dnsmasq:dnsmasq-base musl-gcc:musl-tools \
		iptables-nft:iptables
