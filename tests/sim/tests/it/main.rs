mod delivery;
mod engine;
mod history;
mod planted;
mod seeds;
mod support;
mod world;
