type Props<T extends string> = { label: string; options: Record<T, string>; value: T; onChange: (value: T) => void };

/** A single-choice row of buttons. */
export function SegmentedControl<T extends string>({ label, options, value, onChange }: Props<T>) {
  return (
    <fieldset className="segmented-control" aria-label={label}>
      {(Object.keys(options) as T[]).map((option) => (
        <button key={option} type="button" aria-pressed={option === value} onClick={() => onChange(option)}>
          {options[option]}
        </button>
      ))}
    </fieldset>
  );
}

/** A single-choice dropdown. A `value` that is not in `options` is listed as unavailable. */
export function Select<T extends string>({ label, options, value, onChange }: Props<T>) {
  return (
    <select aria-label={label} value={value} onChange={(event) => onChange(event.target.value as T)}>
      {!Object.hasOwn(options, value) && <option value={value}>{value} (unavailable)</option>}
      {(Object.keys(options) as T[]).map((option) => (
        <option key={option} value={option}>
          {options[option]}
        </option>
      ))}
    </select>
  );
}

/** Returns `name` if it is a key of `options`, and the first key otherwise. */
export function resolveOption<T extends string>(options: Record<T, unknown>, name: string | undefined): T {
  return (name && Object.hasOwn(options, name) ? name : Object.keys(options)[0]) as T;
}
