import { useMutation } from "@tanstack/react-query";
import { Upload as UploadIcon } from "lucide-react";
import { useRef } from "react";
import { ApiError, api, readBody } from "../api/client";
import { Button } from "../ui/Button";
import { ApiErrorMessage, Callout } from "../ui/States";

type Options = { header?: boolean; totalRows?: "skip" | "keep" };
type Upload = Options & { file: File };

/** The answers to each ambiguity that the server reports, by its `details.option`. */
const ANSWERS: Record<string, Record<string, Options>> = {
  header: { "Use as header": { header: true }, "Use as data": { header: false } },
  totalRows: { "Skip totals": { totalRows: "skip" }, "Keep as data": { totalRows: "keep" } },
};

async function readUtf8(file: File): Promise<string> {
  const bytes = await file.arrayBuffer();
  try {
    return new TextDecoder("utf-8", { fatal: true }).decode(bytes);
  } catch {
    throw new Error(`${file.name} is not UTF-8; save it as UTF-8.`);
  }
}

type Props = { definition: string; onStart: () => void; onRead: (items: unknown[]) => void };

export function TableUpload({ definition, onStart, onRead }: Props) {
  const fileInput = useRef<HTMLInputElement>(null);
  const { mutate, error, variables } = useMutation({
    mutationFn: async ({ file, ...options }: Upload) => {
      const body = { text: await readUtf8(file), fileName: file.name, definition, ...options };
      return readBody(api.POST("/v1/workflow-table", { body }));
    },
    onMutate: onStart,
    onSuccess: ({ items }) => onRead(items),
  });
  const answers = error instanceof ApiError && ANSWERS[String(error.info.details?.option)];
  return (
    <>
      <div className="flex-row table-upload">
        <Button icon={UploadIcon} onClick={() => fileInput.current?.click()}>
          From CSV or TSV…
        </Button>
        <span className="muted small">{variables?.file.name}</span>
        <input
          ref={fileInput}
          hidden
          type="file"
          accept=".csv,.tsv"
          onChange={({ target }) => {
            if (target.files?.[0]) mutate({ file: target.files[0] });
            // Otherwise, choosing the same file again after correcting it would fire no event.
            target.value = "";
          }}
        />
      </div>
      {answers && variables ? (
        <Callout tone="warning">
          <p>{error.message.replace(/; pass --.*/s, ".")}</p>
          <div className="flex-row">
            {Object.entries(answers).map(([label, options]) => (
              <Button key={label} onClick={() => mutate({ ...variables, ...options })}>
                {label}
              </Button>
            ))}
          </div>
        </Callout>
      ) : (
        <ApiErrorMessage error={error} />
      )}
    </>
  );
}
