//! Turns a job's times into accelerator utilisation and a verdict.

use serde::Serialize;

use super::job::{Epoch, Job};
use super::source::File;
use crate::cli::output;

/// Samples this much smaller than the shape's ask too little of the storage for a verdict.
const LEAST_SAMPLE_SHARE: f64 = 0.9;
/// In a shorter epoch, what the readers gather during the first step can hide a slow storage.
const STEADY_STEPS: u64 = 500;

#[derive(Serialize)]
pub struct Report {
    shape: &'static str,
    accelerators: usize,
    readers: usize,
    seed: u64,
    files: usize,
    bytes: u64,
    epochs: Vec<Row>,
    /// The mean over the epochs.
    utilisation_percent: Option<f64>,
    pass_mark_percent: f64,
    passed: Option<bool>,
    notes: Vec<String>,
}

#[derive(Serialize)]
struct Row {
    steps: u64,
    samples: u64,
    bytes: u64,
    seconds: f64,
    samples_per_second: f64,
    bytes_per_second: f64,
    utilisation_percent: Option<f64>,
}

impl Row {
    /// As in MLPerf Storage's rules, the first step counts for the rates but not for utilisation.
    fn new(job: &Job, epoch: &Epoch) -> Self {
        let seconds = epoch.time.as_secs_f64();
        let computing = job.compute.as_secs_f64() * (epoch.steps - 1) as f64;
        let running = (epoch.time - epoch.first_step).as_secs_f64();
        Self {
            steps: epoch.steps,
            samples: epoch.samples,
            bytes: epoch.bytes,
            seconds,
            samples_per_second: epoch.samples as f64 / seconds,
            bytes_per_second: epoch.bytes as f64 / seconds,
            utilisation_percent: (!job.compute.is_zero()).then(|| 100.0 * computing / running),
        }
    }
}

impl Report {
    pub fn new(job: &Job, files: &[File], epochs: Vec<Epoch>) -> Self {
        let shape = &job.shape;
        let epochs = Vec::from_iter(epochs.iter().map(|epoch| Row::new(job, epoch)));
        let sum: Option<f64> = epochs.iter().map(|row| row.utilisation_percent).sum();
        let utilisation = sum.map(|sum| sum / epochs.len() as f64);
        let total = |field: fn(&Row) -> u64| epochs.iter().map(field).sum::<u64>();
        let sample = total(|row| row.bytes) / total(|row| row.samples);
        let is_full_size = sample as f64 >= LEAST_SAMPLE_SHARE * shape.sample_bytes as f64;

        let mut notes = vec!["This is a simulation, not an official MLPerf result.".to_owned()];
        if utilisation.is_some() && !is_full_size {
            notes.push(format!(
                "There is no verdict: samples average {}, and those of {} have {}.",
                output::size(sample),
                shape.name,
                output::size(shape.sample_bytes)
            ));
        }
        if utilisation.is_some() && epochs.iter().any(|row| row.steps < STEADY_STEPS) {
            notes.push(format!(
                "Epochs of under {STEADY_STEPS} steps overstate utilisation; add files."
            ));
        }
        Self {
            shape: shape.name,
            accelerators: job.accelerators,
            readers: job.readers,
            seed: job.seed,
            files: files.len(),
            bytes: (files.iter()).fold(0, |sum, file| file.size.saturating_add(sum)),
            epochs,
            utilisation_percent: utilisation,
            pass_mark_percent: shape.pass_mark,
            passed: (utilisation.filter(|_| is_full_size)).map(|mean| mean >= shape.pass_mark),
            notes,
        }
    }

    pub fn text(&self) -> String {
        // Rounded down, so that a failure never shows the pass mark.
        let percent = |value: f64| format!("{:.1}%", (value * 10.0).floor() / 10.0);
        let job = format!(
            "{}, accelerators {}, readers {} each, seed {}",
            self.shape, self.accelerators, self.readers, self.seed
        );
        let files = output::counted(self.files as u64, "file");
        let data = format!("{files}, {}", output::size(self.bytes));
        let mut head = vec![["workload".to_owned(), job], ["dataset".to_owned(), data]];
        if let Some(mean) = self.utilisation_percent {
            let verdict = match self.passed {
                Some(true) => "pass",
                Some(false) => "fail",
                None => "no verdict",
            };
            let (mean, mark) = (percent(mean), self.pass_mark_percent);
            let line = format!("{mean} against a pass mark of {mark}%: {verdict}");
            head.push(["utilisation".to_owned(), line]);
        }
        let rows = self.epochs.iter().zip(1u32..).map(|(row, number)| {
            [
                number.to_string(),
                row.steps.to_string(),
                format!("{:.2} s", row.seconds),
                format!("{:.0}", row.samples_per_second),
                format!("{}/s", output::size(row.bytes_per_second as u64)),
                row.utilisation_percent.map_or("-".into(), percent),
            ]
        });
        let heading = ["EPOCH", "STEPS", "TIME", "SAMPLES/S", "RATE", "UTILISATION"];
        let (head, rows) = (output::table(&head), output::section(heading, rows));
        format!("{head}{rows}\n{}\n", self.notes.join("\n"))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::shape::Model;
    use super::*;

    /// UNet3D in epochs of 11 steps of 1 s, whose last ten took the given times together.
    fn report(seconds: &[f64], sample_bytes: u64) -> Report {
        let job = Job {
            shape: Model::Unet3d.shape(),
            accelerators: 1,
            readers: 1,
            epochs: seconds.len(),
            seed: 0,
            compute: Duration::from_secs(1),
        };
        let epoch = |&seconds: &f64| Epoch {
            steps: 11,
            samples: 77,
            bytes: 77 * sample_bytes,
            time: Duration::from_secs_f64(67.0 + seconds),
            first_step: Duration::from_secs(67),
        };
        Report::new(&job, &[], seconds.iter().map(epoch).collect())
    }

    #[test]
    fn the_first_step_counts_for_the_rate_and_not_for_utilisation() {
        let row = &report(&[10.0], 1).epochs[0];
        assert_eq!(row.utilisation_percent, Some(100.0));
        assert_eq!(row.samples_per_second, 1.0);
    }

    #[test]
    fn the_mean_over_epochs_passes_from_the_mark_up_if_samples_are_full_size() {
        let at_the_mark = report(&[10.0, 12.5], 146_600_628);
        assert_eq!(at_the_mark.utilisation_percent, Some(90.0));
        assert_eq!(at_the_mark.passed, Some(true));
        let below = report(&[10.0, 12.501], 146_600_628).text();
        assert!(below.contains("89.9% against a pass mark of 90%: fail"));
        assert_eq!(report(&[10.0], 100_000_000).passed, None);
    }
}
