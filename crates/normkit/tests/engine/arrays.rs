//! `ndarray` views.

use ndarray::{Array, Array2, s};
use normkit::{Engine, Forward, Input, Layout, Norm, Output};

#[test]
fn columns_of_matrices_equal_dense_slices() -> normkit::Result<()> {
    let wide = Array::from_shape_fn((40, 9), |(row, column)| ((row * 9 + column) as f32).sin());
    let dense = wide.slice(s![.., 2..7]).to_owned();
    let (norm, mut engine) = (Norm::layer(dense.shape(), 1)?, Engine::new());
    let (mut expected, mut joined) = (Array2::<f32>::zeros((40, 5)), Array2::<f32>::ones((40, 8)));
    let call = Forward::new(Input::try_from(dense.view())?, Output::try_from(expected.view_mut())?);
    norm.forward(&mut engine, call)?;
    let y = Output::try_from(joined.slice_mut(s![.., 3..]))?;
    norm.forward(&mut engine, Forward::new(Input::try_from(wide.slice(s![.., 2..7]))?, y))?;
    assert_eq!(joined.slice(s![.., 3..]), expected);
    assert!(
        expected.iter().all(|&y| y != 0.0) && joined.slice(s![.., ..3]).iter().all(|&y| y == 1.0)
    );
    Ok(())
}

#[test]
fn other_strides_and_shapes_are_refused() -> normkit::Result<()> {
    let matrix = Array2::<f32>::zeros((4, 6));
    for view in [matrix.t(), matrix.slice(s![.., ..;2]), matrix.slice(s![..;-1, ..])] {
        assert!(Input::try_from(view).unwrap_err().to_string().contains("strides"));
    }
    // Longer rows would reach into columns that the view does not own.
    let (columns, mut y) = (Input::try_from(matrix.slice(s![.., ..3]))?, [0.0f32; 12]);
    let norm = Norm::batch(&[3, 4], Layout::ChannelsLast)?;
    let error = norm.forward(&mut Engine::new(), Forward::new(columns.row_stride(4), &mut y));
    assert_eq!(error.unwrap_err().to_string(), "x: expected 3 rows of 4, found 4 of 3");
    Ok(())
}
