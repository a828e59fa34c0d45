# The programs that the tests profile. Each FILE.c becomes $(OUT)/FILE; variants are listed below.
OUT ?= $(error set OUT to a folder)
CFLAGS = -O1 -Wall -Wextra -Werror -fno-omit-frame-pointer -pthread -I../../../shared-abi/include

PLAIN = $(basename $(wildcard *.c))
VARIANTS = classic-32

all: $(addprefix $(OUT)/,$(PLAIN) $(VARIANTS))

$(OUT)/%: %.c $(wildcard *.h) Makefile | $(OUT)
	$(CC) $(CFLAGS) $< -o $@

$(OUT)/%-32: %.c $(wildcard *.h) Makefile | $(OUT)
	$(CC) $(CFLAGS) -m32 $< -o $@

$(OUT):
	mkdir -p $@
