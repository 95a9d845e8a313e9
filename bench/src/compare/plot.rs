//! Bar charts as SVG: a bar for each median, and a line from the least round to the most.

use plotters::prelude::*;

use super::results::{Results, Spread, rounded};

const OURS: RGBColor = RGBColor(0x1f, 0x6f, 0xb2);
const OTHERS: RGBColor = RGBColor(0xb0, 0xb6, 0xbd);
const WIDTH: u32 = 760;
const BAR_HEIGHT: u32 = 32;

/// A file's name, its title, and a label and a figure for each bar.
type Chart = (&'static str, &'static str, &'static [(&'static str, &'static str)]);

const CHARTS: [Chart; 4] = [
    (
        "end-to-end.svg",
        "Published and delivered, MB/s",
        &[
            ("Weirline, one node", "both.mb_per_s"),
            ("Weirline, 3 replicas", "replicated-both.mb_per_s"),
            ("Iggy, TLS, no acks", "iggy-tls-both.mb_per_s"),
            ("The same, 4 MB batches", "iggy-tls-large-both.mb_per_s"),
        ],
    ),
    (
        "ingest.svg",
        "Ingest, MB/s",
        &[
            ("Bare QUIC sink", "sink.mb_per_s"),
            ("Bare disk, synced", "disk.mb_per_s"),
            ("Weirline", "ingest.mb_per_s"),
            ("Iggy, plain TCP", "iggy-plain.mb_per_s"),
            ("Iggy, TLS", "iggy-tls.mb_per_s"),
            ("Iggy, TLS, 4 MB batches", "iggy-tls-large.mb_per_s"),
            ("Iggy, QUIC", "iggy-quic.mb_per_s"),
            ("NATS, not synced", "nats.mb_per_s"),
        ],
    ),
    (
        "consume.svg",
        "Consume, MB/s",
        &[
            ("Weirline, durable acks", "consume.mb_per_s"),
            ("Iggy, plain TCP, no acks", "iggy-plain.consume_mb_per_s"),
            ("Iggy, TLS, no acks", "iggy-tls.consume_mb_per_s"),
            ("The same, 4 MB polls", "iggy-tls-large.consume_mb_per_s"),
            ("Iggy, QUIC, no acks", "iggy-quic.consume_mb_per_s"),
            ("NATS, cumulative acks", "nats.cumulative_consume_mb_per_s"),
            ("NATS, each acked", "nats.consume_mb_per_s"),
        ],
    ),
    (
        "latency.svg",
        "End to end at one rate, p99 in ms",
        &[("Weirline", "paced-as-iggy.p99_ms"), ("Iggy, TLS", "iggy-tls-paced.p99_ms")],
    ),
];

/// Each chart that has a bar, with its file's name.
pub(super) fn all(results: &Results) -> anyhow::Result<Vec<(&'static str, String)>> {
    let mut drawings = Vec::new();
    for (name, title, bars) in CHARTS {
        let bars: Vec<_> =
            bars.iter().rev().filter_map(|(label, figure)| Some((*label, results.figure(figure)?))).collect();
        if !bars.is_empty() {
            drawings.push((name, draw(title, &bars)?));
        }
    }
    Ok(drawings)
}

/// The first bar is the lowest.
fn draw(title: &str, bars: &[(&str, Spread)]) -> anyhow::Result<String> {
    let mut drawing = String::new();
    {
        let area =
            SVGBackend::with_string(&mut drawing, (WIDTH, 90 + BAR_HEIGHT * bars.len() as u32)).into_drawing_area();
        area.fill(&WHITE)?;
        let longest = bars.iter().map(|(_, spread)| spread.most).fold(f64::MIN_POSITIVE, f64::max);
        let mut chart = ChartBuilder::on(&area)
            .caption(title, ("sans-serif", 20))
            .margin(10)
            .margin_left(190)
            .x_label_area_size(25)
            .build_cartesian_2d(0.0..longest * 1.12, 0.0..bars.len() as f64)?;
        chart.configure_mesh().disable_mesh().disable_y_axis().x_label_formatter(&|value| format!("{value}")).draw()?;
        for (place, (label, spread)) in bars.iter().enumerate() {
            let middle = place as f64 + 0.5;
            let colour = if label.starts_with("Weirline") { OURS } else { OTHERS };
            chart.draw_series([Rectangle::new(
                [(0.0, middle - 0.35), (spread.median, middle + 0.35)],
                colour.filled(),
            )])?;
            chart.draw_series([PathElement::new([(spread.least, middle), (spread.most, middle)], BLACK)])?;
            let (end, height) = chart.backend_coord(&(spread.most, middle));
            area.draw(&Text::new(*label, (10, height - 6), ("sans-serif", 16)))?;
            area.draw(&Text::new(rounded(spread.median), (end + 6, height - 6), ("sans-serif", 16)))?;
        }
        area.present()?;
    }
    Ok(drawing)
}
