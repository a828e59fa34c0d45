//! Language runtimes whose frames are read from memory. Each directory recognises its runtime,
//! knows its struct layouts, decodes its names and lines, and classifies its native frames.

pub mod python;
