import { useMutation } from "@tanstack/react-query";
import { Trash2 } from "lucide-react";
import { type ReactNode, useId, useState } from "react";
import { Button, IconButton } from "./Button";
import { ApiErrorMessage } from "./States";

type Props = {
  title: string;
  submitLabel: string;
  variant?: "primary" | "danger";
  action: (form: FormData) => Promise<unknown>;
  onClose: () => void;
  children: ReactNode;
};

export const showModal = (dialog: HTMLDialogElement | null) => dialog?.showModal();

/** A modal form that runs `action` on submit. It closes on success, and shows the error on failure. */
export function Dialog({ title, submitLabel, variant = "primary", action, onClose, children }: Props) {
  const headingId = useId();
  const mutation = useMutation({ mutationFn: action, onSuccess: onClose });
  return (
    <dialog ref={showModal} onClose={onClose} aria-labelledby={headingId}>
      <form
        className="stack"
        onSubmit={(event) => {
          event.preventDefault();
          mutation.mutate(new FormData(event.currentTarget));
        }}
      >
        <h2 id={headingId}>{title}</h2>
        {children}
        <ApiErrorMessage error={mutation.error} />
        <div className="flex-row justify-end">
          <Button onClick={(event) => event.currentTarget.closest("dialog")?.close()}>Go back</Button>
          <Button type="submit" variant={variant} disabled={mutation.isPending}>
            {submitLabel}
          </Button>
        </div>
      </form>
    </dialog>
  );
}

export function DeleteButton({ noun, action, children }: { noun: string } & Pick<Props, "action" | "children">) {
  const [isConfirming, setConfirming] = useState(false);
  return (
    <>
      <IconButton icon={Trash2} label={`Delete ${noun}`} onClick={() => setConfirming(true)} />
      {isConfirming && (
        <Dialog
          title={`Delete this ${noun}?`}
          submitLabel="Delete"
          variant="danger"
          action={action}
          onClose={() => setConfirming(false)}
        >
          <p>{children}</p>
        </Dialog>
      )}
    </>
  );
}
