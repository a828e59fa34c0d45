import java.lang.management.ManagementFactory;
import java.nio.file.Files;
import java.nio.file.Path;

/** Prints the JVM arguments, command line, environment and signal masks, then exits with 7. */
public class PrintState {
    public static void main(String[] arguments) throws Exception {
        System.out.println(ManagementFactory.getRuntimeMXBean().getInputArguments());
        for (var file : new String[] {"cmdline", "environ"})
            System.out.println(Files.readString(Path.of("/proc/self", file)));
        for (var line : Files.readAllLines(Path.of("/proc/self/status")))
            if (line.matches("Sig(Ign|Blk).*")) System.out.println(line);
        System.exit(7);
    }
}
