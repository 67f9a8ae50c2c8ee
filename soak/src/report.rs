//! Lays out the plots of the HTML report, which needs no script and no other file.

use minijinja::{Environment, context};
use serde::Serialize;

use crate::monitor::Sample;
use crate::results::{Summary, mib};

/// Of a plot's area, in the units of its SVG.
const WIDTH: f64 = 860.0;
const HEIGHT: f64 = 150.0;
/// These get a line across every plot.
const MARKED: [&str; 2] = ["restart", "lost_device"];

type Series = (&'static str, fn(&Sample) -> Option<f64>);

#[derive(Serialize)]
struct Plot {
    title: &'static str,
    /// Each with its name and its points.
    lines: Vec<(&'static str, String)>,
    /// Each with its height and its label.
    ticks: Vec<(f64, String)>,
}

/// A round step that covers `most` in about four.
fn step(most: f64) -> f64 {
    let unit = 10_f64.powf((most.max(1e-3) / 4.0).log10().floor());
    [1.0, 2.0, 5.0, 10.0]
        .map(|factor| factor * unit)
        .into_iter()
        .find(|step| step * 5.0 >= most)
        .unwrap_or(unit)
}

fn label(value: f64) -> String {
    ((value * 1e4).round() / 1e4).to_string()
}

fn plot(
    title: &'static str,
    series: &[Series],
    samples: &[Sample],
    x: impl Fn(f64) -> f64,
) -> Plot {
    let most = series
        .iter()
        .flat_map(|(_, value)| samples.iter().filter_map(value))
        .fold(0.0, f64::max);
    let steps = (most / step(most)).ceil().max(1.0);
    let step = step(most);
    let y = |value: f64| HEIGHT * (1.0 - value / (step * steps));
    let points = |value: fn(&Sample) -> Option<f64>| {
        samples
            .iter()
            .filter_map(|sample| {
                Some(format!(
                    "{:.1},{:.1} ",
                    x(sample.seconds),
                    y(value(sample)?)
                ))
            })
            .collect::<String>()
    };
    Plot {
        title,
        lines: series
            .iter()
            .map(|&(name, value)| (name, points(value)))
            .filter(|(_, points)| !points.is_empty())
            .collect(),
        ticks: (0..=steps as usize)
            .map(|index| index as f64 * step)
            .map(|value| (y(value), label(value)))
            .collect(),
    }
}

pub fn render(summary: &Summary, samples: &[Sample]) -> Result<String, minijinja::Error> {
    let seconds = samples.last().map_or(1.0, |sample| sample.seconds);
    let x = |time: f64| (WIDTH * time / seconds * 10.0).round() / 10.0;
    let plots: [(_, &[Series]); 4] = [
        (
            "Throughput, a second",
            &[
                ("tokens", |sample| Some(sample.tokens_per_second)),
                ("operations", |sample| Some(sample.operations_per_second)),
            ],
        ),
        (
            "Time to first token, ms",
            &[
                ("median", |sample| Some(sample.first_token?.p50)),
                ("p99", |sample| Some(sample.first_token?.p99)),
            ],
        ),
        (
            "Time between tokens, ms",
            &[
                ("median", |sample| Some(sample.between_tokens?.p50)),
                ("p99", |sample| Some(sample.between_tokens?.p99)),
            ],
        ),
        (
            "Memory, MiB",
            &[
                ("process", |sample| Some(mib(sample.process?.bytes))),
                ("KV held", |sample| Some(mib(sample.kv_bytes?[0]))),
                ("KV parked", |sample| Some(mib(sample.kv_bytes?[1]))),
                ("device", |sample| sample.device_bytes.map(mib)),
            ],
        ),
    ];
    let struck = |kind: &str| {
        Vec::from_iter(
            samples
                .iter()
                .filter(|sample| sample.faults.contains_key(kind))
                .map(|sample| x(sample.seconds)),
        )
    };
    let times = (0..)
        .map(|index| f64::from(index) * step(seconds))
        .take_while(|time| *time <= seconds);
    let mut environment = Environment::new();
    environment.add_template("report.html", include_str!("report.html"))?;
    environment.get_template("report.html")?.render(context! {
        summary,
        growth => summary.growth.as_ref().map(ToString::to_string),
        plots => plots.map(|(title, series)| plot(title, series, samples, x)),
        faults => Vec::from_iter(summary.faults_by_kind.iter().map(|(kind, count)| (kind.replace('_', " "), count, struck(kind)))),
        marks => MARKED.map(struck).concat(),
        times => Vec::from_iter(times.map(|time| (x(time), label(time)))),
        width => WIDTH,
        height => HEIGHT,
    })
}
