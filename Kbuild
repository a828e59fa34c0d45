# SPDX-License-Identifier: GPL-2.0

# Defaults for an out-of-tree build. In a kernel tree, Kconfig sets these options.
ifneq ($(KBUILD_EXTMOD),)
CONFIG_SYSPROF := m
CONFIG_SYSPROF_UNWIND ?= y
endif

# The in-kernel unwinder needs a lockless VMA lookup, which exists only with per-VMA locks.
ifeq ($(CONFIG_SYSPROF_UNWIND)$(CONFIG_PER_VMA_LOCK),yy)
ccflags-y += -DSYSPROF_UNWIND
rustflags-y += --cfg sysprof_unwind
endif

# Selects the Linux 6.x variants in kmod/src/sys/compat.rs.
ifeq ($(VERSION),6)
rustflags-y += --cfg sysprof_linux_6
endif

obj-$(CONFIG_SYSPROF) += sysprof_module.o
sysprof_module-y := kmod/src/sysprof_main.o kmod/src/sys/glue.o
