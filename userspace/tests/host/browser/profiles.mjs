// Builds the profiles whose shapes the tests depend on, and exports them to the current directory.

import { readFileSync, writeFileSync } from "node:fs";
import { run } from "./harness.mjs";

const LIBC = "/lib/libc.so.6";
const count = (length) => Array.from({ length }, (_, index) => index);

/** Writes `perf script` text. A sample is [µs, comm, PID, frames as [name, file] outermost first]. */
function writeScript(file, samples) {
  const text = samples.map(([time, comm, pid, frames]) => {
    const lines = frames.map(([name, path]) => {
      return `\t${path.includes("kernel") ? "ffffffff81000010" : "1000"} ${name}+0x4 (${path})\n`;
    });
    const header = `${comm} ${pid}/${pid} [000] ${(100 + time / 1e6).toFixed(6)}: 1000000 cpu-clock:`;
    return `${header}\n${lines.reverse().join("")}\n`;
  });
  writeFileSync(file, text.join(""));
}

/**
 * A program with namesakes, long lists and deep stacks, under eight start-up frames. `stepN` calls
 * `alloc` and `hash` for N / 8 samples each, and `descend` has 60 frames below it.
 */
function writeApp(file, program, hasNewFunction) {
  const own = (...names) => names.map((name) => [name, program]);
  const startUp = [...own("_start"), ...count(6).map((it) => [`init${it}`, LIBC]), ...own("main")];
  const stacks = [[1, [["_start", "/lib/ld-linux-x86-64.so.2"]]]];
  const add = (samples, ...frames) => stacks.push([samples, [...startUp, ...frames]]);
  add(3, ...own("poll"), ["futex_wait", "[kernel.kallsyms]"]);
  add(40, ...own("lock"), ["futex_wait", LIBC]);
  add(900, ...own("descend", ...count(60).map((it) => `level${it}`)));
  add(50, ...own("descend", ...count(45).map((it) => `level${it}`), "needle"));
  add(200, ...own("render", "needle"));
  for (const step of count(80)) {
    for (const leaf of ["alloc", "hash"]) add(1 + (step >> 3), ...own(`step${step}`, leaf));
  }
  if (hasNewFunction) add(500, ...own("regression"));
  const all = stacks.flatMap(([samples, frames]) => count(samples).map(() => frames));
  // A stride that is prime to the length spreads each stack over the time.
  writeScript(
    file,
    all.map((_, index) => [1000 * index, program.slice(-5), 7, all[(index * 7919) % all.length]]),
  );
}

writeApp("old.txt", "/opt/app-1", false);
writeApp("new.txt", "/opt/app-2", true);
run("export", "new.txt", "-o", "app.html");
run("diff", "old.txt", "new.txt", "-o", "sides.html");

const root = (index) => (index % 2 ? "_start" : "parse");
writeScript(
  "half.txt",
  count(100).map((it) => [
    it,
    "app",
    7,
    [
      [root(it), "/opt/app"],
      ["lex", "/opt/app"],
    ],
  ]),
);
run("export", "half.txt", "-o", "half.html");

// Two recordings of four hours, from 03:00 and from 08:00 in the tests' zone, with a sample a second.
// The second has 20 more a second from 09:30:00 to 09:30:10. Of the formats with both a date and
// timestamps, .syscap has the date as text, at offset 8.
const NIGHT = { "early.syscap": "2026-05-03T21:30:00Z", "late.syscap": "2026-05-04T02:30:00Z" };
for (const [file, date] of Object.entries(NIGHT)) {
  const sample = (time, name) => [
    time,
    "web",
    7,
    [
      ["main", "/opt/web"],
      [name, "/opt/web"],
    ],
  ];
  const spike = count(file === "late.syscap" ? 200 : 0).map((it) =>
    sample(5400e6 + it * 5e4, "rebuild"),
  );
  const samples = [...count(4 * 3600).map((it) => sample(it * 1e6, "serve")), ...spike];
  writeScript(
    "night.txt",
    samples.sort((a, b) => a[0] - b[0]),
  );
  run("export", "night.txt", "-o", file);
  const bytes = readFileSync(file);
  bytes.write(date, 8);
  writeFileSync(file, bytes);
}
/** The arguments that load them as one folder. */
export const NIGHT_ARGS = ["--since", "2026-05-01", ...Object.keys(NIGHT)];
run("export", ...NIGHT_ARGS, "-o", "night.html");

// Like a build: twelve processes whose command lines differ only in a late argument.
const job = `./indexer 20 -I /opt/toolchains/x86_64-linux-gnu/include -O2 src/generated/unit$unit.c -o /dev/null`;
run(
  "record",
  "-b",
  "perf",
  "-o",
  "build.sysprof",
  "--",
  "sh",
  "-c",
  `for unit in $(seq 12); do ${job} & done; wait`,
);
run("export", "build.sysprof", "--command-lines", "-o", "build.html");
