# ONNX Runtime and TensorRT have no build for a Python newer than the one in .python-version.
PINNED := python$(shell cat .python-version)
PYTHON ?= $(shell $(PINNED) -c '' 2>/dev/null && echo $(PINNED) || echo python3)
BIN := $(CURDIR)/.venv/bin
HAS_GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
EXTRAS := dev
ifneq ($(HAS_GPU),)
EXTRAS := dev,tensorrt$(shell nvidia-smi | grep -q 'CUDA Version: 12' && echo -cu12)
endif

.PHONY: demo test test-arm test-gpu bench lint ptx

# The main job. WEIGHTS, DATA and SIZE become the options of those names.
demo: .venv/installed
	"$(BIN)/pidnet-deploy" $(if $(WEIGHTS),--weights "$(WEIGHTS)") $(if $(DATA),--data "$(DATA)") $(if $(SIZE),--size $(SIZE))

test: .venv/installed
	OMP_WAIT_POLICY=passive "$(BIN)/pytest" -q -n 2 --dist loadgroup

# Needs Debian's qemu-user and g++-aarch64-linux-gnu.
test-arm: .venv/installed
	PIDNET_TEST_ARM=1 "$(BIN)/pytest" -q tests/product/test_arm.py

test-gpu: .venv/installed
	"$(BIN)/python" -m benchmarks.gpu $(if $(PIDNET_TEST_DATA),"$(PIDNET_TEST_DATA)")

bench: .venv/installed
	"$(BIN)/python" -m benchmarks.cpu "$(or $(PIDNET_TEST_DATA),$(error set PIDNET_TEST_DATA))"
	"$(BIN)/python" -m benchmarks.interfaces "$(PIDNET_TEST_DATA)"
	"$(BIN)/python" -m benchmarks.frames "$(PIDNET_TEST_DATA)"
	"$(BIN)/python" -m benchmarks.networks "$(PIDNET_TEST_DATA)"

lint: .venv/installed
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

ptx: .venv/installed
	"$(BIN)/python" -m pidnet_deploy.imaging.ptx

# With no GPU, torch's CPU build does the same work and saves a download of 3 GB.
.venv/installed: pyproject.toml .python-version
	$(PYTHON) -m venv .venv
ifeq ($(HAS_GPU),)
	"$(BIN)/pip" install -q --retries 0 torch torchvision --index-url https://download.pytorch.org/whl/cpu \
	  2>/dev/null || echo "torch's CPU build cannot be reached, so its CUDA build is installed"
endif
	"$(BIN)/pip" install -q -e ".[$(EXTRAS)]"
	touch $@
