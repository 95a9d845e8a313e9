//! What an installed node offers its host: `doctor`, the manual pages, and its talk with systemd.

mod doctor;
mod service;
