// Runs all tests of the HTML report in one browser. ../html.rs records and exports some profiles in
// the current directory, and sets SYSPROF_READER to the sysprof-rs binary.

import "./figures.mjs";
import "./identity.mjs";
import "./scrolling.mjs";
import "./timeline.mjs";
import "./layout.mjs";
import "./random.mjs";
