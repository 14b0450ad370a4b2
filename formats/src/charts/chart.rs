//! Line and bar charts, side by side in one SVG picture.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

const PANEL_PIXELS: (u32, u32) = (520, 380);
/// A chart with more series than colours gets no legend.
const COLOURS: [RGBColor; 8] = [
    RGBColor(47, 101, 214),
    RGBColor(217, 113, 14),
    RGBColor(18, 143, 99),
    RGBColor(196, 54, 112),
    RGBColor(125, 82, 199),
    RGBColor(20, 148, 178),
    RGBColor(140, 109, 49),
    RGBColor(96, 104, 116),
];
/// A series with more points is drawn without dots.
const MAX_DOTS: usize = 50;
/// The share of the plot's height that one line of the legend takes.
const LEGEND_LINE_SHARE: f64 = 0.07;
/// The share of the space between two ticks that a bar takes.
const BAR_WIDTH: f64 = 0.6;

pub struct Panel<'a> {
    pub kind: Kind,
    pub x_label: &'a str,
    pub y_label: &'a str,
    /// The labels for x = 0, 1, 2 and so on. If it is empty, the axis shows x as a number.
    pub ticks: Vec<String>,
    pub series: Vec<Series>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// The y axis spans only the values.
    Lines,
    LinesFromZero,
    /// Each series stands on those before it.
    StackedBars,
}

pub struct Series {
    /// For the legend, unless it is empty.
    pub name: String,
    pub points: Vec<(u64, f64)>,
}

pub fn svg(panels: &[Panel]) -> Result<String> {
    let mut text = String::new();
    let size = (PANEL_PIXELS.0 * panels.len() as u32, PANEL_PIXELS.1);
    let picture = SVGBackend::with_string(&mut text, size).into_drawing_area();
    picture.fill(&WHITE)?;
    for (area, panel) in picture.split_evenly((1, panels.len())).into_iter().zip(panels) {
        draw(&area, panel)?;
    }
    picture.present()?;
    drop(picture);
    Ok(text)
}

fn draw(area: &DrawingArea<SVGBackend, Shift>, panel: &Panel) -> Result<()> {
    let points = || panel.series.iter().flat_map(|series| &series.points);
    let xs = points().map(|&(x, _)| x).chain(0..panel.ticks.len() as u64).map(|x| x as f64);
    let is_in_legend = |series: &&Series| {
        !series.name.is_empty() && !series.points.is_empty() && panel.series.len() <= COLOURS.len()
    };
    let legend_lines = panel.series.iter().filter(is_in_legend).count();
    let legend_share = LEGEND_LINE_SHARE * legend_lines as f64;
    let legend_room = |height: f64| height * legend_share / (1.0 - legend_share);
    // The legend gets room of its own: below the lowest point, or at the top if the axis is from 0.
    let (ys, legend_position) = if panel.kind == Kind::Lines {
        let ys = axis_range(points().map(|&(_, y)| y), 0.0);
        (ys.start - legend_room(ys.end - ys.start)..ys.end, SeriesLabelPosition::LowerRight)
    } else {
        let tops = points().map(|&(x, y)| y.max(stack_height(panel, panel.series.len(), x)));
        let top = axis_range(tops.chain([0.0]), 0.0).end;
        (0.0..top + legend_room(1.1 * top), SeriesLabelPosition::UpperLeft)
    };
    let x_margin = if panel.kind == Kind::StackedBars { BAR_WIDTH } else { 0.3 };
    let mut chart = ChartBuilder::on(area)
        .margin(18)
        .x_label_area_size(44)
        .y_label_area_size(64)
        .build_cartesian_2d(axis_range(xs, x_margin), ys)?;
    let tick = |&x: &f64| match panel.ticks.get(x.round() as usize) {
        _ if (x - x.round()).abs() > 1e-6 => String::new(),
        Some(name) => name.clone(),
        None if panel.ticks.is_empty() => x.round().to_string(),
        None => String::new(),
    };
    (chart.configure_mesh())
        .disable_x_mesh()
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.1))
        .label_style(("sans-serif", 15))
        .x_labels(panel.ticks.len().clamp(8, 16) + 1)
        .x_label_formatter(&tick)
        .y_labels(8)
        .x_desc(panel.x_label)
        .y_desc(panel.y_label)
        .draw()?;

    for (index, (series, colour)) in panel.series.iter().zip(COLOURS.iter().cycle()).enumerate() {
        let Series { name, points } = series;
        let dot = if points.len() <= MAX_DOTS { 3 } else { 0 };
        let line = points.iter().map(|&(x, y)| (x as f64, y));
        let style = colour.filled().stroke_width(2);
        let bar = |&(x, y): &(u64, f64)| {
            let (base, left) = (stack_height(panel, index, x), x as f64 - BAR_WIDTH / 2.0);
            Rectangle::new([(left, base), (left + BAR_WIDTH, base + y)], colour.filled())
        };
        let drawn = match panel.kind {
            Kind::StackedBars => chart.draw_series(points.iter().map(bar))?,
            _ => chart.draw_series(LineSeries::new(line, style).point_size(dot))?,
        };
        if is_in_legend(&series) {
            drawn.label(name).legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
        }
    }
    if legend_lines > 0 {
        (chart.configure_series_labels())
            .position(legend_position)
            .label_font(("sans-serif", 15))
            .background_style(WHITE.mix(0.8))
            .draw()?;
    }
    Ok(())
}

/// How high the bars of the first `count` series reach at `x`. It is 0 in a panel of lines.
fn stack_height(panel: &Panel, count: usize, x: u64) -> f64 {
    let below = panel.series[..count].iter().filter(|_| panel.kind == Kind::StackedBars);
    below.flat_map(|series| &series.points).filter(|(at, _)| *at == x).map(|(_, y)| y).sum()
}

/// From a little below the least value to a little above the greatest. It is never empty.
fn axis_range(values: impl Iterator<Item = f64> + Clone, min_margin: f64) -> std::ops::Range<f64> {
    let (low, high) = (values.clone().reduce(f64::min), values.reduce(f64::max));
    let (low, high) = low.zip(high).unwrap_or((0.0, 1.0));
    let margin = (0.05 * (high - low)).max(min_margin).max(1e-3 * high.abs()).max(1e-6);
    low - margin..high + margin
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_values_are_drawn_and_names_stay_text() {
        for values in [&[][..], &[0.0], &[5.0, 5.0], &[1e-30, 1e38]] {
            let points = (0..).zip(values.iter().copied()).collect();
            let series = vec![Series { name: "<b>".to_owned(), points }];
            let ticks = vec!["<script>".to_owned(), "b".to_owned()];
            let panel = Panel { kind: Kind::Lines, x_label: "x", y_label: "y", ticks, series };
            let text = svg(&[panel]).unwrap();
            assert!(text.contains("&lt;script&gt;") && !text.contains("<b>"), "{values:?}");
            assert_eq!(text.matches("<circle").count(), values.len());
        }
    }

    #[test]
    fn bars_stand_on_each_other_even_if_all_are_empty() {
        for height in [0.0, 2.0] {
            let series =
                [(); 3].map(|()| Series { name: "a".into(), points: vec![(0, height), (1, 0.0)] });
            let (kind, ticks) = (Kind::StackedBars, Vec::new());
            let panel = Panel { kind, x_label: "x", y_label: "y", ticks, series: series.into() };
            assert_eq!([0, 2].map(|count| stack_height(&panel, count, 0)), [0.0, 2.0 * height]);
            // The background, the legend's and six bars.
            assert_eq!(svg(&[panel]).unwrap().matches("<rect").count(), 8);
        }
    }
}
