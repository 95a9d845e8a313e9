mod engine;
mod support;
mod world;
