import { useState } from "react";
import { parseJsonLossless } from "../api/client";
import type { Outline } from "../api/types";
import { formatAsText } from "../lib/format";
import { ListSummary } from "./ListSummary";
import { TableUpload } from "./TableUpload";

type Schema = Outline["inputs"][string];

const MAX_LINES = 10;

const formatValue = (schema: Schema, value: unknown) =>
  schema.type === "string" ? formatAsText(value) : JSON.stringify(value, null, 2);

const formatDefault = (schema: Schema) => (schema.default == null ? "" : formatValue(schema, schema.default));

function parseValue(name: string, schema: Schema, text: string): unknown {
  if (schema.type === "string") return text;
  try {
    return parseJsonLossless(text);
  } catch (error) {
    throw new Error(`${name} must be JSON, with any text in double quotes: ${(error as Error).message}`);
  }
}

/** Returns the form's inputs. One that was left at its default is omitted, so the server supplies the exact value. */
export function readInputs(schemas: Outline["inputs"], form: FormData): Record<string, unknown> {
  const entries = Object.entries(schemas).flatMap(([name, schema]) => {
    const text = String(form.get(name));
    return "default" in schema && text === formatDefault(schema) ? [] : [[name, parseValue(name, schema, text)]];
  });
  return Object.fromEntries(entries);
}

export function InputField({ name, schema, definition }: { name: string; schema: Schema; definition: string }) {
  const isOptional = "default" in schema;
  const [text, setText] = useState(formatDefault(schema));
  const [uploaded, setUploaded] = useState<unknown[]>();
  // While a chosen file is unread, the field is empty and required, so that earlier items cannot be submitted.
  const [awaitsUpload, setAwaitsUpload] = useState(false);
  const allowedValues = schema.type === "boolean" ? [true, false] : (schema.enum as unknown[] | undefined);
  const choices = allowedValues?.filter((choice) => choice !== null).map((choice) => formatValue(schema, choice));
  const isScalar = ["string", "number", "integer"].includes(String(schema.type));
  const onChange = (event: { target: { value: string } }) => {
    setText(event.target.value);
    setUploaded(undefined);
    setAwaitsUpload(false);
  };
  const onUploadStart = () => {
    setText("");
    setUploaded(undefined);
    setAwaitsUpload(true);
  };
  const onUpload = (items: unknown[]) => {
    setText(`[\n${items.map((item) => `  ${JSON.stringify(item)}`).join(",\n")}\n]`);
    setUploaded(items);
  };
  const fieldProps = { id: `input-${name}`, name, value: text, onChange, required: !isOptional || awaitsUpload };
  return (
    <div className="field">
      <div className="flex-row justify-between">
        <label htmlFor={fieldProps.id}>{name}</label>
        <span className="muted small">
          {[schema.type, !isScalar && !choices && "as JSON", !isOptional && "required"].filter(Boolean).join(", ")}
        </span>
      </div>
      {choices ? (
        <select {...fieldProps}>
          {schema.default == null && <option value="">{isOptional ? "Not set" : "Choose…"}</option>}
          {choices.map((choice) => (
            <option key={choice} value={choice}>
              {choice}
            </option>
          ))}
        </select>
      ) : (
        <textarea
          {...fieldProps}
          className={isScalar ? undefined : "mono"}
          placeholder={schema.default === null ? "Not set" : undefined}
          spellCheck={false}
          wrap={uploaded ? "off" : undefined}
          rows={Math.max(text.split("\n", MAX_LINES).length, isScalar ? 1 : 3)}
        />
      )}
      {typeof schema.description === "string" && <span className="muted small">{schema.description}</span>}
      {schema.type === "array" && <TableUpload definition={definition} onStart={onUploadStart} onRead={onUpload} />}
      {uploaded && <ListSummary items={uploaded} />}
    </div>
  );
}
