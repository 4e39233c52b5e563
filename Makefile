PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
WEIGHTS ?= $(if $(PIDNET_TEST_DATA),$(PIDNET_TEST_DATA)/reference/camvid_s.pt,random)
SIZE ?= 360x480
DATA ?= $(if $(PIDNET_TEST_DATA),$(PIDNET_TEST_DATA)/camvid)
HAS_GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
EXTRAS := dev
ifneq ($(HAS_GPU),)
EXTRAS := dev,tensorrt
endif

.PHONY: demo test test-gpu bench lint ptx

# The main job. The plan is benched where there is a GPU, and the ONNX file elsewhere.
demo: .venv/installed
	"$(BIN)/pidnet-export" --onnx --weights "$(WEIGHTS)" --size $(SIZE) -o demo/pidnet.onnx
	"$(BIN)/pidnet-build-engine" demo/pidnet.onnx --fp16
	"$(BIN)/pidnet-bench" --engine demo/pidnet.$(if $(HAS_GPU),plan,onnx) $(if $(DATA),--data "$(DATA)")

test: .venv/installed
	OMP_WAIT_POLICY=passive "$(BIN)/pytest" -q -n 2

test-gpu: .venv/installed
	"$(BIN)/python" -m benchmarks.gpu "$(or $(PIDNET_TEST_DATA),$(error set PIDNET_TEST_DATA))"

bench: .venv/installed
	"$(BIN)/python" -m benchmarks.cpu "$(or $(PIDNET_TEST_DATA),$(error set PIDNET_TEST_DATA))"

lint: .venv/installed
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

ptx: .venv/installed
	"$(BIN)/python" -m pidnet_deploy.kernels.ptx

# With no GPU, take torch's CPU build: from pip's own sources if they have it, else from PyTorch's.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
ifeq ($(HAS_GPU),)
	"$(BIN)/pip" install -q "torch==2.13.0+cpu" 2>/dev/null \
	  || "$(BIN)/pip" install -q torch --index-url https://download.pytorch.org/whl/cpu
endif
	"$(BIN)/pip" install -q -e ".[$(EXTRAS)]"
	touch $@
