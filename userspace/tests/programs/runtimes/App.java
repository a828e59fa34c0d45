import java.lang.management.ManagementFactory;

public class App {
    static long sink;

    static void inner(int count) {
        for (int i = 0; i < count; i++) sink = (sink * 31 + i) % 1000003;
    }

    static void outer() {
        for (int i = 0; i < 100; i++) inner(500);
    }

    public static void main(String[] arguments) {
        var threads = ManagementFactory.getThreadMXBean();
        double seconds = Double.parseDouble(System.getenv("WORK"));
        // Warm up: with -Xbatch, both methods are compiled once this loop ends.
        for (int i = 0; i < 1000; i++) outer();
        long end = threads.getCurrentThreadCpuTime() + (long) (seconds * 1e9);
        System.out.println("ready");
        while (threads.getCurrentThreadCpuTime() < end) outer();
    }
}
