mod delivery;
mod engine;
mod support;
mod world;
