//! The log, tested over the simulated disk.

mod cost;
mod crash;
mod damage;
mod disk;
mod journal;
mod model;
mod offline;
mod reading;
mod space;
mod support;
mod tail;
mod versions;
mod writing;
