// Prints each sample of a .syscap as a folded stack, symbolized by GNOME Sysprof's libsysprof.
#include <stdio.h>
#include <sysprof.h>

static void print_sample(const SysprofCaptureSample *sample, SysprofSymbolResolver *resolvers[2])
{
	SysprofAddressContext context = SYSPROF_ADDRESS_CONTEXT_NONE, next;
	GString *line = g_string_new("");

	for (unsigned i = 0; i < sample->n_addrs; i++) {
		char *name = NULL;
		GQuark tag;

		if (sysprof_address_is_context_switch(sample->addrs[i], &next)) {
			context = next;
			continue;
		}
		for (int r = 0; r < 2 && !name; r++)
			name = sysprof_symbol_resolver_resolve_with_context(resolvers[r],
				sample->frame.time, sample->frame.pid, context, sample->addrs[i], &tag);
		if (line->len)
			g_string_prepend(line, ";");
		if (context == SYSPROF_ADDRESS_CONTEXT_KERNEL)
			g_string_prepend(line, "_[k]");
		g_string_prepend(line, name ? name : "[unknown]");
	}
	printf("%s 1\n", line->str);
}

int main(int argc, char **argv)
{
	SysprofCaptureReader *reader = argc == 2 ? sysprof_capture_reader_new(argv[1]) : NULL;
	SysprofSymbolResolver *resolvers[2] = {
		sysprof_kernel_symbol_resolver_new(),
		sysprof_jitmap_symbol_resolver_new(),
	};
	SysprofCaptureFrameType type;

	if (!reader)
		return 1;
	for (int r = 0; r < 2; r++) {
		sysprof_symbol_resolver_load(resolvers[r], reader);
		sysprof_capture_reader_reset(reader);
	}
	while (sysprof_capture_reader_peek_type(reader, &type)) {
		if (type == SYSPROF_CAPTURE_FRAME_SAMPLE)
			print_sample(sysprof_capture_reader_read_sample(reader), resolvers);
		else if (!sysprof_capture_reader_skip(reader))
			return 1;
	}
	return 0;
}
