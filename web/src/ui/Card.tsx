import type { ReactNode } from "react";

export function Card({ title, action, children }: { title: string; action?: ReactNode; children: ReactNode }) {
  return (
    <section className="card stack">
      <div className="flex-row">
        <h2 className="grow">{title}</h2>
        {action}
      </div>
      {children}
    </section>
  );
}
