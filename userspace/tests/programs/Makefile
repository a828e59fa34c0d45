# The programs that the tests profile. Each FILE.c becomes $(OUT)/FILE; variants are listed below:
# "nofp" has no frame pointers, "nocfi" also has no CFI, and "nopie" is linked at a fixed address.
.DEFAULT_GOAL = all
OUT ?= $(error set OUT to a directory)
MACHINE ?= $(shell uname -m)
MUSL_CC ?= musl-gcc
CFLAGS = -O1 -Wall -Wextra -Werror -fno-omit-frame-pointer -pthread -I../../../shared-abi/include

PLAIN = $(filter-out machine plugin,$(basename $(wildcard *.c)))
VARIANTS = machine.so bad_disk.so $(addprefix known_stacks-,$(KNOWN_STACKS)) plugin-first.so plugin-second.so plugin-stripped.so
VARIANTS += $(addprefix callers-,$(CALLERS)) payload.so payload-headerless.so scopes scopes-lto gopher discarded
VARIANTS += $(addprefix stub-,$(LINKERS)) interpreter-embedded interpreter-musl
ifeq ($(MACHINE),x86_64)
VARIANTS += classic-32 released-32 known_stacks-32
else
CFLAGS += -mno-omit-leaf-frame-pointer
# This program looks for a return address in the stack copy, where it would still have its PAC bits.
$(OUT)/released: CFLAGS += -mbranch-protection=none
endif

KNOWN_STACKS = nofp debug lld mold lld-nopie mold-nopie static
known_stacks_nofp = -O2 -fomit-frame-pointer
known_stacks_debug = -O2 -g
known_stacks_lld = -fuse-ld=lld -fPIE -pie
known_stacks_mold = -fuse-ld=mold -fPIE -pie
known_stacks_lld-nopie = -fuse-ld=lld -fno-PIE -no-pie
known_stacks_mold-nopie = -fuse-ld=mold -fno-PIE -no-pie
known_stacks_static = -static
plugin_stripped = -s

LINKERS = bfd lld mold

CALLERS = nofp nocfi debug-frame musl musl-static
callers_nofp = -O2 -fomit-frame-pointer
callers_nocfi = $(callers_nofp) -fno-asynchronous-unwind-tables
callers_debug-frame = $(callers_nocfi) -g
callers_musl = $(callers_nofp)
callers_musl-static = $(callers_nofp) -static

all: $(addprefix $(OUT)/,$(PLAIN) $(VARIANTS))

$(OUT)/%: %.c $(wildcard *.h) Makefile | $(OUT)
	$(CC) $(CFLAGS) $< -o $@

# Under emulation, the dynamic linker would dominate the run time of its short processes.
$(OUT)/churn: CFLAGS += -static
# The recorder of this program may have too little memory to load libc's debug file.
$(OUT)/faulter: CFLAGS += -static

$(OUT)/%-32: %.c $(wildcard *.h) Makefile | $(OUT)
	$(CC) $(CFLAGS) -m32 $< -o $@

$(addprefix $(OUT)/known_stacks-,$(KNOWN_STACKS)): $(OUT)/known_stacks-%: known_stacks.c work.h Makefile | $(OUT)
	$(CC) $(CFLAGS) $(known_stacks_$*) $< -o $@

$(OUT)/plugin-%.so: plugin.c work.h Makefile | $(OUT)
	$(CC) $(CFLAGS) -shared -fPIC -fno-toplevel-reorder -DHOT=in_$* $(plugin_$*) $< -o $@

$(OUT)/machine.so: machine.c Makefile | $(OUT)
	$(CC) $(CFLAGS) -shared -fPIC $< -o $@

$(OUT)/bad_disk.so: others/bad_disk.c Makefile | $(OUT)
	$(CC) $(CFLAGS) -shared -fPIC $< -o $@

$(addprefix $(OUT)/callers-,$(CALLERS)): $(OUT)/callers-%: callers.c work.h Makefile | $(OUT)
	$(if $(findstring musl,$*),$(MUSL_CC),$(CC)) $(CFLAGS) $(callers_$*) $< -o $@

$(addprefix $(OUT)/stub-,$(LINKERS)): $(OUT)/stub-%: others/stub.c work.h Makefile | $(OUT)
	$(CC) $(CFLAGS) $(known_stacks_nofp) -fuse-ld=$* -fPIE -pie $< -o $@

$(OUT)/libinterpreter.so: others/interpreter.c Makefile | $(OUT)
	$(CC) -O2 -DLIBRARY -shared -fPIC $< -o $@

$(OUT)/_greenlet.so: others/greenlet.c Makefile | $(OUT)
	$(CC) -O2 -shared -fPIC $< -o $@

$(OUT)/interpreter-embedded: others/interpreter.c work.h $(OUT)/libinterpreter.so $(OUT)/_greenlet.so
	$(CC) -O2 -D_GNU_SOURCE= -DPROGRAM -fno-PIE -no-pie $< -L$(OUT) -Wl,--no-as-needed -l:_greenlet.so -linterpreter '-Wl,-rpath,$$ORIGIN' -o $@

$(OUT)/interpreter-musl: others/interpreter.c work.h Makefile | $(OUT)
	$(MUSL_CC) -O2 -D_GNU_SOURCE= -static $< -o $@

$(OUT)/payload.so: others/payload.c Makefile | $(OUT)
	$(CC) -O2 -shared -fPIC -nostdlib -Wl,-Bsymbolic,-e,payload_entry $< -o $@

$(OUT)/payload-headerless.so: $(OUT)/payload.so
	llvm-objcopy-19 --strip-sections $< $@

$(OUT)/scopes $(OUT)/scopes-lto: others/scopes.cpp work.h Makefile | $(OUT)
	$(CXX) -O2 -g -U_GNU_SOURCE $(if $(findstring lto,$(@F)),-flto) $< -o $@

$(OUT)/discarded: others/discarded.c known_stacks.c work.h Makefile | $(OUT)
	$(CC) -O1 -g -ffunction-sections -fno-reorder-functions -c $< -o $@.o
	$(CC) $(CFLAGS) -Wl,--gc-sections known_stacks.c $@.o -o $@

# Go's build cache tracks flags but not headers in other directories, so pass the header's checksum.
$(OUT)/gopher: others/gopher.go work.h | $(OUT)
	GOCACHE=$(abspath $(OUT))/go-cache CGO_ENABLED=1 CGO_CFLAGS=-DHEADER_SUM=$$(cksum <work.h | cut -d ' ' -f 1) \
		go build -buildvcs=false -ldflags='-s -w' -o $@ $<

$(OUT):
	mkdir -p $@
