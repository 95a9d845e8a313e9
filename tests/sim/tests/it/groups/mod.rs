mod assigned;
mod classic;
mod client;
mod keeping;
mod shares;
mod storm;
mod tenants;
